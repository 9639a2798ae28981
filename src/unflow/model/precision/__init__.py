"""Trading precision for speed and memory, under a guard that measures what it costs.

`guard.calibrate` runs the exact model on the user's requests (`survey`), and then the narrow one. If an
output's `deviation` is beyond the tolerance, it `estimates` each layer's part in that, and makes a `search`
for the most that can stay narrow. No step is timed, so the same requests always give the same choice.
"""
