"""Sequences and audio clips with their labels: readers, generators and the bundled case studies."""

from starreach.datasets import case_studies, speech
from starreach.datasets.dataset import Dataset
from starreach.datasets.labels import LabelMap, map_labels
from starreach.datasets.load import load_dataset

__all__ = ["Dataset", "LabelMap", "case_studies", "load_dataset", "map_labels", "speech"]
