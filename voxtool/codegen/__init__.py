"""A saved model as C.

`planning` writes the model's usual plan for a card that need not be here, and `program` turns that into
tables. `source` prints those after the code in `templates`, which only replays them.
"""
