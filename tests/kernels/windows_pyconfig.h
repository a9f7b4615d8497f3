// Stands in for Windows' pyconfig.h, so that the bindings can be compiled for it with this Python's headers.
#define Py_PYCONFIG_H  // the guard of this system's own

#include <io.h>

#define MS_WINDOWS
#define MS_WIN32
#define MS_WIN64
#define NT_THREADS
#define HAVE_DECLSPEC_DLL
#define HAVE_SSIZE_T 1
#define HAVE_WCHAR_H
#define Py_ENABLE_SHARED
#define ALIGNOF_LONG 4
#define ALIGNOF_SIZE_T 8
#define SIZEOF_INT 4
#define SIZEOF_LONG 4
#define SIZEOF_LONG_LONG 8
#define SIZEOF_SIZE_T 8
#define SIZEOF_VOID_P 8
#define SIZEOF_WCHAR_T 2
