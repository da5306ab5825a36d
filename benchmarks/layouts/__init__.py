"""Bugs of split models from public reports, each with a healthy twin.

The models are a two-block transformer of width 32, a mixture of four experts and one MLP block, trained for
one or two AdamW steps on two or four Gloo ranks. A bug's right place is its module or, in a loss, a clip or
an update, its function. A model wrote the bugs and chose the places, from the mechanism that an excerpt of
each report describes. None runs the original code.
"""
