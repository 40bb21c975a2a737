"""Turn text into a folder of token ids, for surefoot.Tokens and the lm recipe.

Each document is followed by the tokenizer's end token. A row of JSON Lines, Parquet or CSV is a
document, and so is a whole text file. Run the same command again to go on after a kill.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from surefoot.cli import output, paths
from surefoot.errors import SurefootError, counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILES", nargs="+", help="files, or folders of them")
    parser.add_argument(
        "--tokenizer", metavar="NAME", required=True, help="a Hugging Face name or folder"
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder to write")
    parser.add_argument("--column", metavar="NAME", help="the column to read (default: text)")
    parser.add_argument("--lines", action="store_true", help="a text file has a document a line")
    parser.add_argument(
        "--skip-bad-rows", action="store_true", help="leave out rows that cannot be read"
    )


def run(args: argparse.Namespace) -> None:
    if "://" in args.out:
        raise SurefootError(f"Cannot write to the URL {args.out}. Give a path.")
    given = [paths.existing(name, "The input") for name in args.files]

    from surefoot.cli.tokenizing import tokenize
    from surefoot.data.corpus import CorpusWriter, TokenizerRecord
    from surefoot.recipes.files.corpus import TEXT
    from surefoot.recipes.lm.documents import Documents, input_files
    from surefoot.recipes.lm.encoding import Encoder

    output.show_notices()
    out = Path(os.path.expanduser(args.out))
    files = [file for path in given for file in input_files(path)]
    files = [file for file in files if not file.resolve().is_relative_to(out.resolve())]
    if not files:
        raise SurefootError(f"{given[0]} holds no text, JSON, CSV or Parquet file outside --out.")
    encoder = Encoder(args.tokenizer)
    column = replace(TEXT, override=args.column, setting="--column")
    documents = Documents(column, by_line=args.lines, skip_bad_rows=args.skip_bad_rows)
    record = TokenizerRecord(
        name=args.tokenizer, hash=encoder.hash, size=encoder.size, end_token=encoder.end
    )
    with CorpusWriter(out, record, {"column": args.column, "lines": args.lines}) as writer:
        resumed = writer.manifest.tokens > 0
        tokenize(files, documents, encoder, writer)
    done = writer.manifest
    summary = f"{counted(done.tokens, 'token')} in {counted(done.documents, 'document')}"
    skipped = f", without {counted(documents.skipped, 'bad row')}" if documents.skipped else ""
    if skipped and resumed:  # finished files are not read again
        skipped += " in the files read this time"
    print(output.printable(f"{out} holds {summary}{skipped}."))
