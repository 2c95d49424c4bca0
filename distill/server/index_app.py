"""The HTTP API of `serve-index`."""

import base64
import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict, Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from clip_distill.errors import ClipDistillError
from clip_distill.recipes.commands.search import Searcher
from clip_distill.runtime.encoder import MAX_TEXT_LENGTH
from clip_distill.runtime.preprocessing import ImageInput
from clip_distill.searching.searcher import parse_conditions

MAX_BODY_BYTES = 20_000_000
MAX_BATCH_SIZE = 64
MAX_TOP = 1000
_MAX_FILTER_SIZE = 100

type QueryText = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_LENGTH)]
type FilterValue = str | bool | int | float
type FilterValues = FilterValue | Annotated[list[FilterValue], Field(max_length=_MAX_FILTER_SIZE)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelled filter must not return unfiltered hits

    top: int = Field(10, ge=1, le=MAX_TOP)
    min_score: float | None = Field(None, ge=-1, le=1, description="The lowest cosine similarity to return.")
    path_prefix: str | None = Field(None, description="A directory on the server, to which the hits are limited.")
    compare: bool = Field(False, description="Whether to use the model or index in --compare.")


class ImageParameters(Options):
    where: list[str] = Field([], max_length=_MAX_FILTER_SIZE, description="Required metadata, as COLUMN=VALUE.")


class TextParameters(ImageParameters):
    q: QueryText


class BatchRequest(Options):
    queries: list[QueryText] = Field(max_length=MAX_BATCH_SIZE)
    where: dict[str, FilterValues] = Field({}, max_length=_MAX_FILTER_SIZE)


class Hit(BaseModel):
    id: str
    score: float
    metadata: dict[str, Any]


class SearchResult(BaseModel):
    hits: list[Hit]


class BatchResult(BaseModel):
    results: list[SearchResult]


class AsciiJsonResponse(JSONResponse):
    """Escapes non-ASCII characters, because a file name that is not valid UTF-8 cannot be sent otherwise."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def create_app(searchers: Sequence[Searcher], token: str | None, allowed_hosts: Sequence[str] | None) -> FastAPI:
    """Return the application.

    Args:
        searchers: The searcher, optionally followed by the one to compare it with.
        token: The bearer token that every route with indexed data requires, or None for no authentication.
        allowed_hosts: The accepted `Host` headers, against DNS rebinding. None accepts any.
    """
    app = FastAPI(title="clip-distill", docs=None)  # the documentation pages load scripts from a CDN
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    if allowed_hosts:
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts)
    page = files(__package__).joinpath("index_page.html").read_text("utf-8")
    page_headers = {"Content-Security-Policy": _create_content_policy(page)}

    def require_token(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
        if not (token and secrets.compare_digest(credentials.credentials.encode(), token.encode())):
            raise HTTPException(401, "The bearer token is wrong.", {"WWW-Authenticate": "Bearer"})

    def is_healthy() -> bool:
        try:
            for searcher in searchers:
                searcher.refresh()
        except ClipDistillError:
            return False
        return True

    @app.exception_handler(ClipDistillError)
    def report_error(_: Request, error: ClipDistillError) -> Response:
        return AsciiJsonResponse({"detail": str(error)}, 400 if is_healthy() else 503)

    @app.exception_handler(RequestValidationError)
    def report_invalid_request(_: Request, error: RequestValidationError) -> Response:
        """The default handler echoes the input, which can be megabytes long or not encodable."""
        details = [{key: detail[key] for key in ("loc", "msg", "type")} for detail in error.errors()]
        return AsciiJsonResponse({"detail": details}, 422)

    @app.get("/", include_in_schema=False)
    def get_page() -> Response:
        return HTMLResponse(page, headers=page_headers)

    @app.get("/health")
    def get_health() -> Response:
        """Return status 200 if the index and its model can be used, and otherwise 503."""
        return JSONResponse({"status": "ok"}) if is_healthy() else JSONResponse({"status": "unavailable"}, 503)

    app.include_router(_create_search_router(searchers), dependencies=[Depends(require_token)] if token else [])
    return app


def _create_content_policy(page: str) -> str:
    """Allow only the page's own inline script and style, and requests to its own origin."""
    hashes = {
        tag: base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    }
    inline_rules = "".join(f"{tag}-src 'sha256-{digest}'; " for tag, digest in hashes.items())
    return f"default-src 'none'; {inline_rules}connect-src 'self'; img-src blob: data:; frame-ancestors 'none'"


def _create_search_router(searchers: Sequence[Searcher]) -> APIRouter:
    router = APIRouter()

    def get_searcher(compare: bool) -> Searcher:
        if compare and len(searchers) == 1:
            raise HTTPException(400, "compare is set, but the server was started without --compare.")
        return searchers[compare]

    def find_results(queries: Sequence[ImageInput], options: ImageParameters | BatchRequest) -> list[dict[str, Any]]:
        where = options.where if isinstance(options, BatchRequest) else parse_conditions(options.where)
        results = get_searcher(options.compare).search_batch(
            queries, options.top, where=where, path_prefix=options.path_prefix, min_score=options.min_score
        )
        return [
            {"hits": [{"id": hit.id, "score": hit.score, "metadata": hit.metadata} for hit in hits]} for hits in results
        ]

    @router.get("/search", response_model=SearchResult)
    def search_text(parameters: Annotated[TextParameters, Query()]) -> Response:
        """Search by a text."""
        return AsciiJsonResponse(find_results([parameters.q], parameters)[0])

    image_body = {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}

    @router.post("/search/image", response_model=SearchResult, openapi_extra={"requestBody": image_body})
    async def search_image(request: Request, parameters: Annotated[ImageParameters, Query()]) -> Response:
        """Search by the image file that is the request's body."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the image file as the body, as with `curl --data-binary @query.jpg`.")
        return AsciiJsonResponse((await run_in_threadpool(find_results, [await request.body()], parameters))[0])

    @router.post("/search/batch", response_model=BatchResult)
    def search_batch(request: BatchRequest) -> Response:
        """Search by several texts."""
        return AsciiJsonResponse({"results": find_results(request.queries, request)})

    @router.get("/thumbnail", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    def get_thumbnail(entry_id: Annotated[str, Query(alias="id")], compare: bool = False) -> Response:
        """Return a JPEG of the first image with this id."""
        if (content := get_searcher(compare).create_thumbnail(entry_id)) is None:
            raise HTTPException(404, "The index has no readable image with this id.")
        # The resource policy stops other sites from embedding the image.
        headers = {"Cache-Control": "private, max-age=60", "Cross-Origin-Resource-Policy": "same-origin"}
        return Response(content, media_type="image/jpeg", headers=headers)

    @router.get("/info")
    def get_info() -> Response:
        """Describe the index and its model, and then those in --compare."""
        return AsciiJsonResponse({"searchers": [searcher.describe() for searcher in searchers]})

    return router
