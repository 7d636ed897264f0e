"""What each kind of device wants: its kernels, its sizes and its habits."""
