"""The kernels: arithmetic written once (rules, formats, decisions), and two back ends that compile it."""
