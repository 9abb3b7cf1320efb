"""Triton's wire protocol.

Only the coordinator imports this: its names collide with those of `tritonclient`, which a
program may want to use beside `ftclient`.
"""
