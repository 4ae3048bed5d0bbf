"""Writes scikit-learn's digits to an .npz file, shuffled, with a fifth of them held back.

They are the test set of E. Alpaydin's "Optical Recognition of Handwritten Digits".
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
file = parser.parse_args().file

images, labels = load_digits(return_X_y=True)
arrays = (images / 16).astype(np.float32), labels.astype(np.int32)
parts = train_test_split(*arrays, test_size=0.2, random_state=0, stratify=labels)
np.savez(file, images=parts[0], held_images=parts[1], labels=parts[2], held_labels=parts[3])
