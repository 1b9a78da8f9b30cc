"""Defines the fused operators that also exchange data between ranks. Their samples are calls of a group of one."""
