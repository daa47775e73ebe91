"""Spares Triton's interpreter work that has no effect on a kernel's result, and is half of its time."""

import dataclasses

from triton.runtime import interpreter


def speed_up(monkeypatch):
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # It would work out whether each sum overflows, and ignore the answer.
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    # A launch patches the language, and so does every call of a device function. Once a module is enough.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_anew(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_anew)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
