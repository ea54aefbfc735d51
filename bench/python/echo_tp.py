import multitrans

for tx in multitrans.Shell():
    with tx:
        tx.reply(tx.read())
