"""An ordinary Flask application, which knows nothing of multitrans. It serves ~ of its user."""

import os
import shutil
import zlib

from flask import Flask, request, send_from_directory

app = Flask(__name__)
served = 0


@app.route("/who/<path:rest>", methods=["GET", "POST", "PATCH", "PROPFIND", "DELETE"])
def who(rest):
    global served
    served += 1
    return {
        "uid": os.getuid(),
        "user": request.remote_user,
        "served": served,
        "method": request.method,
        "url": request.url,
        "rest": rest,
        "body": request.get_data(as_text=True),
        "headers": sorted(request.headers.keys(lower=True)),
    }


@app.get("/home/<name>")
def download(name):
    return send_from_directory(os.path.expanduser("~"), name)


@app.put("/home/<name>")
def upload(name):
    with open(os.path.expanduser(f"~/{name}"), "wb") as file:
        shutil.copyfileobj(request.stream, file)
    return "", 204


@app.post("/form")
def form():
    file = request.files["file"]
    return f"{os.fstat(file.fileno()).st_uid} {len(file.read())}"


@app.put("/sum")
def checksum():
    length = crc = 0
    while data := request.stream.read(1 << 20):
        length, crc = length + len(data), zlib.crc32(data, crc)
    return f"{length} {crc:08x}"


@app.get("/lines")
def lines():
    def generate():
        if fails_at_once:
            raise RuntimeError("the password is hunter2")
        yield from (f"{number}\n" for number in range(3))
        if fails:
            raise RuntimeError("in the middle")

    fails, fails_at_once = "fail" in request.args, "raise" in request.args
    return generate()
