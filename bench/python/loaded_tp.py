"""An echo behind a real application's start-up. Its argument is `django` or `pandas`."""

import io
import site
import sys
from collections.abc import Callable

import multitrans

# The wheel is only unpacked beside this file, and a template needs its .pth file to be run.
site.addsitedir(sys.path[0])

urlpatterns: list[object] = []


def load_django() -> Callable[[bytes], bytes]:
    from django.conf import settings  # type: ignore[import-not-found]
    from django.core.wsgi import get_wsgi_application  # type: ignore[import-not-found]
    from django.http import HttpResponse  # type: ignore[import-not-found]
    from django.urls import path  # type: ignore[import-not-found]

    apps = ["admin", "auth", "contenttypes", "sessions", "messages"]
    settings.configure(
        SECRET_KEY="bench",
        ROOT_URLCONF="__main__",
        ALLOWED_HOSTS=["*"],
        INSTALLED_APPS=[f"django.contrib.{app}" for app in apps],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
    )
    application = get_wsgi_application()
    urlpatterns.append(path("", lambda request: HttpResponse(request.body)))
    post = {"REQUEST_METHOD": "POST", "PATH_INFO": "/", "HTTP_HOST": "bench"}

    def echo(body: bytes) -> bytes:
        environ = {**post, "CONTENT_LENGTH": len(body), "wsgi.input": io.BytesIO(body)}
        return b"".join(application(environ, lambda *_: None))

    return echo


def load_pandas() -> Callable[[bytes], bytes]:
    import numpy  # type: ignore[import-not-found]
    import pandas  # type: ignore[import-untyped]

    table = pandas.DataFrame(numpy.ones((2_500_000, 10)))
    return lambda body: body if table.iloc[:1000].sum().sum() == 10_000 else b"a wrong sum"


shell = multitrans.Shell()
handle = {"django": load_django, "pandas": load_pandas}[sys.argv[1]]()
for tx in shell:
    tx.reply(handle(tx.read()))
