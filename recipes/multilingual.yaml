# clip-distill run multilingual --data captions.csv --minutes 30 --out runs/multilingual
# For captions and queries that are not in English.
# Hardware: one core of an AMD EPYC (Zen 4).
# Result: not measured with this version.
teacher: google/siglip2-base-patch16-224
student: multilingual
