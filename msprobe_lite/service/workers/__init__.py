"""Chooses the workers, schedules calls onto them, and checks the calls inside each worker process."""
