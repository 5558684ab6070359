from torch import nn


def make(shape):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU())
