"""Describes the commands and Python names that users' programs depend on.

To pin a release, run this file with `commands` and then with `python`, in an environment that has
that release installed, and save what it prints.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import sys

import pydantic
from google.protobuf.message import Message

_EXPORTING_MODULES = ("tokenway", "tokenway_tools")
_GENERATED_MODULES = ("fleet_pb2", "fleet_pb2_grpc", "inference_pb2", "inference_pb2_grpc")
_SPECIAL_METHODS = {
    *("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"),
    *("__iter__", "__next__", "__aiter__", "__anext__"),
}


def describe_commands():
    """Every flag and positional argument of every command, with what it takes."""
    from tokenway_tools.cli.main import build_parser

    return dict(_arguments(build_parser(), "tokenway"))


def _arguments(parser, command):
    positionals = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subcommand in action.choices.items():
                yield from _arguments(subcommand, f"{command} {name}")
            continue
        names = action.option_strings
        if not names:
            positionals += 1
            names = [f"#{positionals}"]
        choices = action.choices and [str(choice) for choice in action.choices]
        takes = {"nargs": action.nargs, "required": action.required, "choices": choices}
        for name in names:
            yield f"{command} {name}", takes


def describe_python():
    """For each public name, its parameters if it can be called, and otherwise None."""
    from tokenway import AsyncClient, Client
    from tokenway.client.request import GenerateOptions

    names = {}
    for module_name in _EXPORTING_MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            names |= _describe(f"{module_name}.{name}", getattr(module, name))
    for client in (Client, AsyncClient):
        stream = inspect.signature(client.stream, eval_str=True).return_annotation
        members = _describe(f"tokenway.{client.__name__}.stream()", stream)
        names |= {name: value for name, value in members.items() if "__init__" not in name}
    for option in GenerateOptions.__optional_keys__:
        names[f"tokenway.Client.generate({option}=)"] = None
    for module_name in _GENERATED_MODULES:
        names |= _describe_generated(importlib.import_module(f"tokenway.v1.{module_name}"))
    return dict(sorted(names.items()))


def _describe(name, value):
    if not inspect.isclass(value):
        return {name: _parameters(value)}
    names = {name: None}
    for member_name, member in inspect.getmembers(value):
        is_public = not member_name.startswith("_") or member_name in _SPECIAL_METHODS
        if is_public and _is_ours(value, member_name):
            names[f"{name}.{member_name}"] = _parameters(member)
    for field in _fields(value):
        names[f"{name}.{field}"] = None
    return names


def _is_ours(cls, member_name):
    owner = next((base for base in cls.__mro__ if member_name in vars(base)), object)
    return owner.__module__.startswith("tokenway") and not member_name.startswith("model_")


def _fields(cls):
    if issubclass(cls, pydantic.BaseModel):
        return list(cls.model_fields)
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
    return []


def _parameters(value):
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return None
    return [
        {
            "name": parameter.name,
            "kind": parameter.kind.name,
            "default": None if parameter.default is parameter.empty else repr(parameter.default),
        }
        for parameter in inspect.signature(value).parameters.values()
        if not parameter.name.startswith("_")
    ]


def _describe_generated(module):
    names = {}
    for name, value in vars(module).items():
        if name.startswith(("_", "GRPC_")) or inspect.ismodule(value):
            continue
        names[f"{module.__name__}.{name}"] = None
        if inspect.isclass(value) and issubclass(value, Message):
            for field in value.DESCRIPTOR.fields:
                names[f"{module.__name__}.{name}.{field.name}"] = None
    return names


if __name__ == "__main__":
    described = {"commands": describe_commands, "python": describe_python}[sys.argv[1]]()
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in described.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
