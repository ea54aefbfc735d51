"""A TP that runs its first argument as start-up, and its second in each shell.

The reply to a request is its value as an expression.
"""

import sys

scope = {}
exec(sys.argv[1], scope)

import multitrans  # noqa: E402

scope["shell"] = shell = multitrans.Shell()
if sys.argv[2]:
    shell.end_preload()
    exec(sys.argv[2], scope)
for tx in shell:
    with tx:
        scope["tx"] = tx
        tx.reply(str(eval(tx.read(), scope)).encode())
