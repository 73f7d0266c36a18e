"""Groups tokens by the direction of their features."""

from torch import Tensor
from torch.nn import functional as F

_ROUNDS = 12


def cluster(features: Tensor, count: int) -> Tensor:
    """Spherical k-means, started from equal slices along the main axis so that it needs no random numbers."""
    points = F.normalize(features.float() - features.float().mean(0), dim=1)
    axis = points[0]
    for _ in range(_ROUNDS):
        axis = F.normalize(points.T @ (points @ axis), dim=0)
    labels = (points @ axis).argsort().argsort() * count // len(points)
    for _ in range(_ROUNDS):
        centres = F.normalize(points.new_zeros(count, points.shape[1]).index_add_(0, labels, points), dim=1)
        moved = (points @ centres.T).argmax(1)
        if len(moved.unique()) < count:
            break
        labels = moved
    return labels
