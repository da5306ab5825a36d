"""The audits of single ops: what each computes exactly, in each mode and in each order."""
