"""Operators from QTensor to QTensor."""
