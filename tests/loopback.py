"""What the stand-ins for the Hub have in common."""

from http.server import BaseHTTPRequestHandler


class Responder(BaseHTTPRequestHandler):
    """A subclass's `response` gives the status, the body and the headers."""

    def do_HEAD(self):
        status, body, headers = self.response()
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
