"""What the Hopper kernels share: channels, mailboxes, barriers, matmuls, gathers and stores."""
