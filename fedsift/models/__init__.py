"""Models, and what they are made of. Only `pretrained`, `precision` and the networks need torch.

A saved model is data: general layers and their arrays, in three steps.

    embedding.py   each modality's samples become vectors
    experts.py     chains of layers, or a trained network, turn those into logits
    fusion.py      the logits become probabilities
"""
