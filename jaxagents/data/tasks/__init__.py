"""Turns records into tasks.

`layouts.read_row` reads each record by itself, as a `Row`. `whole_file` then decides what no one
row can, such as whether 2 is an option's text or its index, and which scorer each task gets.
"""
