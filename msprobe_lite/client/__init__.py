"""Delivers one process's calls to a server or to a recording, and collects the verdicts.

Sessions, the launcher and sweeps all use it. It loads torch only to send a call, and never loads Twisted.
"""
