"""mindstudio-probe's clients, configs, dumps and reports."""
