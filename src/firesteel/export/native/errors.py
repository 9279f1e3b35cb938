"""Each thread's last error, and the pthread keys under which a thread keeps that and its stack for kernels."""

from firesteel.cpu.code import Reg
from firesteel.export.native.function import MESSAGE_BYTES, Function

_MESSAGE_KEY, _STACK_KEY, _HAS_KEYS = range(3)


def emit() -> list[Function]:
    return [_make_keys(), _error()]


def has_keys(code: Function) -> Reg:
    code.c_call("pthread_once", code.variable("once"), code.own("make_keys"))
    return code.word(_keys(code), _HAS_KEYS)


def stack_key(code: Function) -> Reg:
    return code.word(_keys(code), _STACK_KEY)


def _keys(code: Function) -> Reg:
    return code.variable("keys", 3)


def _make_keys() -> Function:
    code = Function("make_keys", 0)
    for key in (_MESSAGE_KEY, _STACK_KEY):
        code.pass_on(code.c_int("pthread_key_create", code.at(_keys(code), key), code.imported("free")))
    code.set_word(_keys(code), _HAS_KEYS, 1)
    code.give()
    return code


def _error() -> Function:
    """The buffer of the message. Threads that can get none of their own share one."""
    code = Function("error", 0)
    with code.provided(has_keys(code), "ne", 0):
        key = code.word(_keys(code), _MESSAGE_KEY)
        code.pass_on(code.c_call("pthread_getspecific", key))
        with code.provided(made := code.c_call("calloc", 1, MESSAGE_BYTES), "ne", 0):
            with code.provided(code.c_int("pthread_setspecific", key, made), "eq", 0):
                code.give(made)
            code.c_call("free", made)
    code.give(code.variable("message", MESSAGE_BYTES // 8))
    return code
