"""Starts llama.cpp's own server from the xllamacpp package, with the flags of llama-server that export-head prints.

Run it with a Python that has xllamacpp. The package installs in seconds, where llama-server must be compiled.
"""

import argparse
import signal

import xllamacpp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("-m", "-md", "--spec-type", "--host"):
        parser.add_argument(flag, required=True)
    for flag in ("--spec-draft-n-max", "--port", "--ctx-size", "--threads"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--verbosity", type=int, default=1)
    args = parser.parse_args()

    params = xllamacpp.CommonParams()
    params.model.path, params.n_ctx, params.n_parallel = args.m, args.ctx_size, 1
    params.hostnames, params.port, params.verbosity = [args.host], args.port, args.verbosity
    type_name = f"COMMON_SPECULATIVE_TYPE_{args.spec_type.upper().replace('-', '_')}"
    params.speculative.types = [getattr(xllamacpp.common_speculative_type, type_name)]
    draft = params.speculative.draft
    draft.mparams.path, draft.n_max = args.md, args.spec_draft_n_max
    for threads in (params.cpuparams, params.cpuparams_batch, draft.cpuparams, draft.cpuparams_batch):
        threads.n_threads = args.threads
    _server = xllamacpp.Server(params)
    signal.pause()


if __name__ == "__main__":
    main()
