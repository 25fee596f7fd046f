"""The whole-frame classifier: a progressive-curriculum Inception."""
