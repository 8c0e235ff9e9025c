"""`anytune serve`, from its address to its last request."""

from collections.abc import Mapping, Sequence
from typing import Any

from anytune.notices import say
from anytune.server.address import listen, url_of


def run_serve(names: Sequence[str], overrides: Mapping[str, Any], host: str, port: int, api_key: str | None) -> None:
    with listen(host, port, api_key) as listener:
        from anytune.models.loading.source import quiet_transformers
        from anytune.server.app import serve
        from anytune.server.models import load_all, with_bases

        with quiet_transformers():
            models = with_bases(names, overrides)
            with models[0].using_device():
                served, url = load_all(models), url_of(listener)
                say(f"Serving {', '.join(x.name for x in served)}. OpenAI's clients take {url}/v1, and the page is")
                print(url, flush=True)
                serve(served, listener, api_key)
