"""Defines the commands `index`, `search` and `serve-index`."""

import argparse
import json
from pathlib import Path

from jaxagents.support.files import local_path

_SOURCE_HELP = "an index folder, a server's URL, or a corpus, which is indexed into the cache"
_ENCODER_HELP = "a BERT encoder for dense search: intfloat/e5-small-v2, e5:DIR, plain:DIR..."


def register(commands: argparse._SubParsersAction) -> None:
    """Adds the three commands to the command line."""
    index = commands.add_parser("index", help="build a search index, or resume a stopped build")
    index.add_argument("corpus", help="a corpus, a folder of text, or tasks with paragraphs")
    index.add_argument("--out", required=True, metavar="DIR")
    index.add_argument("--encoder", default="", help=f"{_ENCODER_HELP} (default: BM25)")
    faiss = index.add_mutually_exclusive_group()
    faiss.add_argument(
        "--faiss", default="", metavar="FACTORY", help="build a FAISS index, such as IVF4096,SQ8"
    )
    faiss.add_argument(
        "--faiss-file", type=Path, metavar="FILE", help="use this FAISS index of the corpus as is"
    )
    index.set_defaults(run=_index)

    search = commands.add_parser("search", help="print a query's hits as JSON lines")
    search.add_argument("index", metavar="DIR", help=_SOURCE_HELP)
    search.add_argument("query")
    search.add_argument("-k", "--k", type=_positive, default=5, help="hits to print (default: 5)")
    search.add_argument("--encoder", default="", help=_ENCODER_HELP)
    search.set_defaults(run=_search)

    serve = commands.add_parser("serve-index", help="serve an index with Search-R1's protocol")
    serve.add_argument("index", metavar="DIR", help=_SOURCE_HELP)
    serve.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    serve.add_argument(
        "-k", "--k", type=_positive, default=3, help="hits if a request has no topk (default: 3)"
    )
    serve.add_argument("--encoder", default="", help=_ENCODER_HELP)
    serve.set_defaults(run=_serve)


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a positive whole number")
    return int(word)


def _index(args: argparse.Namespace) -> None:
    from jaxagents.data.corpus import read_corpus
    from jaxagents.retrieval.building import build_index
    from jaxagents.retrieval.opening import load_encoder

    manifest = build_index(
        read_corpus(args.corpus),
        local_path(args.out, "--out"),
        encoder=load_encoder(args.encoder),
        faiss_factory=args.faiss,
        faiss_file=args.faiss_file,
    )
    print(json.dumps({"index": args.out, "kind": manifest.kind, "passages": manifest.passages}))


def _search(args: argparse.Namespace) -> None:
    from jaxagents.retrieval.opening import open_retriever

    for hit in open_retriever(args.index, encoder=args.encoder).search([args.query], args.k)[0]:
        print(json.dumps({"id": hit.id, "title": hit.title, "text": hit.text, "score": hit.score}))


def _serve(args: argparse.Namespace) -> None:
    from jaxagents.retrieval.opening import open_retriever
    from jaxagents.retrieval.server import index_server
    from jaxagents.support.serving import listen

    retriever = open_retriever(args.index, encoder=args.encoder)
    listener, url = listen(args.host, args.port)
    url += "/retrieve"
    print(json.dumps({"url": url}), flush=True)
    index_server(retriever, args.k).run([listener])
