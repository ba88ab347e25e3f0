"""What every metric shares: the protocol, the state, and the way from `update` to a kernel."""
