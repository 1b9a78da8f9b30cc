"""Slices a call after it has run, for operators of which one output element depends on a whole long input.

A rule here makes two kinds of slice. One is a smaller call of the same operator. The other holds *partial results*:
the device reduces each block of the input, and the checking host combines those and compares them with the output.
"""
