"""Works out how far a correct floating-point output may be from the reference."""
