"""The wiring of the judging side. Only its workers load torch."""
