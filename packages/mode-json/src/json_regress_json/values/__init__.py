"""Python values that hold more than JSON can: arrays above all.

Each such part stands in the JSON text as a token. The JSON walk pairs the tokens under the rules, and the
tensor kernel judges each pair of arrays, so there is no second comparator:

    {"id": 7, "w": ones(2, "float32")}   ->   {"id": 7, "w": "<mark>0"}   and token 0 is the array
"""
