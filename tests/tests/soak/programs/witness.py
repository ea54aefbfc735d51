import os

import multitrans

for tx in multitrans.Shell():
    with tx:
        tx.reply(b"%d%s" % (os.geteuid(), tx.read().removeprefix(b"uid\nsay ")))
