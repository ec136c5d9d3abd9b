"""Runs one model on several devices. Each rank is a process apart from the scheduler's.

Plans and results go over plain sockets, and only activations over torch.distributed. So the
scheduler never waits inside a collective, and a rank that does can simply be ended.
"""
