# clip-distill demo --out runs/demo
# Font Awesome's free icons with their names and search terms.
# Hardware: two cores of an AMD EPYC (Zen 1).
# Result: docs/benchmarks.md, "The demo".
student: auto
minutes: 4
report: {memory: false}
augment:
  flip: false  # a horizontal flip changes an icon's meaning, such as an arrow's direction
