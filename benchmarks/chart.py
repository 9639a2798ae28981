"""Draw the rows of `compare.py --json` as an SVG: `python chart.py ROWS.json > chart.svg`."""

import json
import math
import sys
from html import escape
from pathlib import Path

LEFT, WIDTH, ROW, TOP = 150, 520, 22, 52
OURS, PEER = "#1f6fb2", "#b8bec6"


def main():
    rows = [
        (name, figures)
        for kind, name, figures in json.loads(Path(sys.argv[1]).read_text())
        if "latency" in kind
    ]
    rows.sort(key=lambda row: row[1]["unflow"] / row[1]["tensorflow"])
    doublings = math.ceil(math.log2(rows[0][1]["tensorflow"] / rows[0][1]["unflow"]))
    height = TOP + ROW * len(rows) + 26

    def text(x, y, words, anchor="start", colour="#222"):
        print(f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>')

    def place(speed):
        """The scale starts at half of TensorFlow's speed."""
        return LEFT + WIDTH * (math.log2(max(speed, 0.5)) + 1) / (doublings + 1)

    def bar(y, thickness, speed, colour):
        width = place(speed) - LEFT
        print(f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="{thickness}" fill="{colour}"/>')

    size = f'width="{LEFT + WIDTH + 50}" height="{height}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">')
    print(f'<rect {size} fill="#fff"/>')
    text(LEFT, 18, "Speed as a multiple of TensorFlow's (the line), by model and batch size, on a log scale")
    text(LEFT, 38, "■ unflow", colour=OURS)
    text(LEFT + 80, 38, "■ tf2onnx or OpenVINO, whichever is faster", colour="#777")
    for at, (name, figures) in enumerate(rows):
        y, speeds = TOP + at * ROW, {engine: figures["tensorflow"] / ms for engine, ms in figures.items()}
        peer = max(
            (speed for engine, speed in speeds.items() if engine not in ("unflow", "tensorflow")), default=0
        )
        text(LEFT - 8, y + 12, name, "end")
        bar(y, 11, speeds["unflow"], OURS)
        bar(y + 12, 5, peer, PEER)
        text(place(max(speeds["unflow"], peer)) + 5, y + 11, f"{speeds['unflow']:.1f}")
    for speed in (2**power for power in range(doublings + 1)):
        text(place(speed), height - 8, f"{speed}x", "middle", "#777")
    print(f'<path d="M{place(1):.1f} {TOP - 4}V{height - 24}" stroke="#222"/>\n</svg>')


if __name__ == "__main__":
    main()
