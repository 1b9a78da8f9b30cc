"""Translates upstream's `config.json` into our options. The values are validated later, like ours."""

import difflib
from pathlib import Path
from typing import Any, Literal

from msprobe_lite.upstream.config.api_lists import translate
from msprobe_lite.util.text import split_list, to_halfwidth

# The debugger reads what `attach` reads, and also `dump_path`.
Side = Literal["attach", "debugger", "server"]

_SWITCHES = {"tensor": "online_run_ut", "run_ut": "is_online"}
_CONNECTION_KEYS = ("host", "port", "tls_path", "nfs_path")
_LISTS = ("rank", "step", "list", "rank_list", "white_list", "black_list")
_KEYS = (*_CONNECTION_KEYS, *_LISTS, *_SWITCHES, *_SWITCHES.values())
_DUMP_KEYS = ("task", "level", "extra_info", "async_dump", "summary_mode", "file_format", "error_data_path")
# A key with one of these values asks for what we do anyway, so it needs no note.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "task": ("tensor", "run_ut"),
    "level": ("L1",),
    "data_mode": (["all"],),
    "port": (-1,),
    "dump_enable": (True,),
    **dict.fromkeys(("enable_dataloader", "async_dump", "is_deterministic", "online_run_ut_recompute"), (False,)),
    **dict.fromkeys(("scope", "backward_input", "acl_config", "host", "tls_path", "nfs_path", *_LISTS), ([], "")),
    **dict.fromkeys(_SWITCHES.values(), (True, False)),
}


class UpstreamConfig:
    """The settings that the client or the server takes from the file.

    The constructor raises a `ValueError` that names the key and says how to correct it.
    """

    def __init__(self, content: dict[str, Any], side: Side) -> None:
        self.settings: dict[str, Any] = {}
        # The key of the file that each setting came from.
        self.keys: dict[str, str] = {}
        self.notes: list[str] = []
        self._unread = _flatten(content)
        if not self._unread.keys() & {"task", "rank", "step"} and not content.keys() & _SWITCHES.keys():
            raise ValueError("it has none of the keys of mindstudio-probe's config.json, such as `task` or `run_ut`")
        task = self._unread["task"] = to_halfwidth(str(content.get("task", "tensor"))).strip().lower()
        if side == "server":
            self._read_server_options()
        else:
            self._read_attach_options("statistics" if task == "statistics" else "tensor")
        if side == "debugger":
            self._read_debugger_options(task)
        self._note_unused_keys(task)

    def _read_attach_options(self, task: str) -> None:
        if section := next((name for name, key in _SWITCHES.items() if self._is_on(f"{name}.{key}")), None):
            if self._set("record", f"{section}.nfs_path"):
                self.notes.append(f"the calls are recorded in `{section}.nfs_path`; check them with msprobe-lite check")
            else:
                self._set_address(section)
                self._set_tls(section, "client.crt")
        elif self._unread.get("tensor.host") or self._unread.get("tensor.nfs_path"):
            self.notes.append("`tensor.online_run_ut` is not true, so the file sends no calls to a server")
        self._set("steps", "step")
        if not self._set("ranks", "rank"):
            self._set("ranks", "run_ut.rank_list")
        if listed := self._names(f"{task}.list"):
            self._set_patterns("include", f"{task}.list", listed, as_substrings=True)
        self._set_lists(has_include=bool(listed))

    def _read_debugger_options(self, task: str) -> None:
        """Take `dump_path`, and drop what only says how to dump, since the stacks' own files have all of that."""
        self._set("out", "dump_path")
        self._unread = {
            key: value
            for key, value in self._unread.items()
            if key.rpartition(".")[0] in ("", task) and key.rpartition(".")[2] not in _DUMP_KEYS
        }

    def _read_server_options(self) -> None:
        # One file often serves both hosts, with the address in one section only.
        section = next((name for name in ("run_ut", "tensor") if self._has_connection(name)), None)
        if section and not self._set("nfs", f"{section}.nfs_path"):
            self._set("host", f"{section}.host")
            self._set("port", f"{section}.port")
            self._set_tls(section, "server.crt")
        self._set("ranks", "run_ut.rank_list")
        self._set_lists()

    def _has_connection(self, section: str) -> bool:
        return any(not _is_unset(key, self._unread.get(f"{section}.{key}")) for key in _CONNECTION_KEYS)

    def _is_on(self, key: str) -> bool:
        if not isinstance(value := self._unread.get(key, False), bool):
            raise ValueError(f"`{key}` is {value!r}; it must be true or false")
        return value

    def _set(self, setting: str, key: str) -> bool:
        if _is_unset(key, value := self._unread.pop(key, None)):
            return False
        self.settings[setting], self.keys[setting] = value, key
        return True

    def _set_address(self, section: str) -> None:
        host, port = (self._unread.pop(f"{section}.{key}", None) for key in ("host", "port"))
        if not isinstance(host, str) or not host.strip():
            raise ValueError(f"`{section}.host` is {host!r}; it must be the name or address of the GPU host")
        if type(port) is not int or not 0 < port < 65536:
            raise ValueError(f"`{section}.port` is {port!r}; it must be a number from 1 to 65535")
        host = to_halfwidth(host).strip()
        self.settings["server"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.keys["server"] = f"{section}.host"

    def _set_tls(self, section: str, certificate: str) -> None:
        """Set the TLS folder. Without the key, 8.1.2 uses the working directory and 1.0.3 uses no TLS."""
        if f"{section}.tls_path" not in self._unread and Path(certificate).exists():
            self._unread[f"{section}.tls_path"] = "."
        self._set("tls", f"{section}.tls_path")

    def _names(self, key: str) -> list[str]:
        names = self._unread.pop(key, None) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f'`{key}` is {names!r}; it must be a list of names, as in ["linear"]')
        return [name for item in names for name in split_list(to_halfwidth(item))]

    def _set_lists(self, has_include: bool = False) -> None:
        white, black = [] if has_include else self._names("run_ut.white_list"), self._names("run_ut.black_list")
        self._set_patterns("include", "run_ut.white_list", white)
        # Where a wanted function shares an operator with an unwanted one, that operator is checked.
        self._set_patterns("exclude", "run_ut.black_list", black, keep=set(white) - set(black))

    def _set_patterns(self, setting: str, key: str, names: list[str], **options: Any) -> None:
        patterns, notes = translate(names, **options)
        if patterns:
            self.settings[setting] = patterns
        if notes:
            self.notes.append(f"in a job under attach, `{key}` picks operators, whoever calls them: {'; '.join(notes)}")

    def _note_unused_keys(self, task: str) -> None:
        words = {}
        for key, value in self._unread.items():
            section, _, name = key.rpartition(".")
            if section and section not in (*_SWITCHES, task):
                words[section] = f"`{section}`"
            elif not any(type(value) is type(each) and value == each for each in _SUPPORTED_VALUES.get(name, ())):
                close = (
                    []
                    if name in (*_KEYS, *_SUPPORTED_VALUES)
                    else difflib.get_close_matches(name.lower(), _KEYS, 1, 0.85)
                )
                shown = key if key.isprintable() else ascii(key)
                words[key] = f"`{shown}`" + (f" (did you mean `{close[0]}`?)" if close else "")
        if words:
            self.notes.append(f"not supported here: {', '.join(sorted(words.values()))}")


def _is_unset(key: str, value: object) -> bool:
    return value in (None, "", []) or (key.endswith("port") and value == -1)


def _flatten(content: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": each for inner, each in value.items() if each is not None}
        elif key in _SWITCHES:
            raise ValueError(f"`{key}` is {value!r}; it must be an object, in braces")
        elif value is not None:
            flat[key] = value
    return flat
