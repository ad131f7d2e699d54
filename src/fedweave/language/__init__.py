"""The decorators, `Value`, the operators and processes. Users reach them through `fedweave`."""
