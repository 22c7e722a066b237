"""Users' data files to token ids and loss masks.

In the order in which a row passes through them:

    sources.py, readers.py     a `data` setting to a stream of rows
    shapes.py, rows.py         a row to an Example: a prompt and its completions, as messages
    template.py, chat.py       an Example to text, then to token ids and a loss mask
    sequences.py               the sequences that a script needs of a row, within max_len
    cache_writer.py, cache.py  those sequences as flat arrays on disk
"""
