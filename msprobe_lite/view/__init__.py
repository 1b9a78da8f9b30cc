"""Serves the pages of a folder to a browser, and keeps them up to date while a run goes on."""
