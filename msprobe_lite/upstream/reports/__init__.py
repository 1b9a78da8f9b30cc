"""Joins the two-way details of an NPU and a GPU into three-way reports."""
