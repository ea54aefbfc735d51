"""What a web portal's handlers would do, as a command: it calls FILES for a named user."""

import argparse
import asyncio
import os
import shlex
import sys
from typing import BinaryIO

import multitrans
import multitrans.aio

client = multitrans.aio.Client()


async def request(user: str | None, words: list[str], upload: BinaryIO, reply: BinaryIO) -> None:
    """`user` is whoever the portal has logged in. The portal's own account needs no rights."""
    if any("\n" in word for word in words):
        raise ValueError("a name or an argument can't hold a line break")
    async with client.allocate("FILES", user=user) as files:
        await files.write(os.fsencode(shlex.join(words)) + b"\n")
        while words[0] == "write" and (chunk := await asyncio.to_thread(upload.read, 1 << 20)):
            await files.write(chunk)
        while chunk := await files.read1():
            reply.write(chunk)
            reply.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--user", help="whom to act for; for root and trusted accounts")
    parser.add_argument("verb", choices=["list", "read", "write", "run"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    words = [options.verb, *options.arguments]
    try:
        asyncio.run(request(options.user, words, sys.stdin.buffer, sys.stdout.buffer))
    except (multitrans.Error, ValueError) as error:
        sys.exit(f"portal: {error}")


if __name__ == "__main__":
    main()
