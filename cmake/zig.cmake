# A toolchain of Clang, libc++ and each system's headers, from the `ziglang` package. It is the default on
# Windows. Elsewhere it cross-compiles, for -DFOREDRAFT_TARGET=aarch64-macos, x86_64-macos or x86_64-windows.

if(NOT FOREDRAFT_ZIG)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import ziglang; print(ziglang.__path__[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF-8)
  file(TO_CMAKE_PATH "${folder}" folder)
  find_program(FOREDRAFT_ZIG zig PATHS "${folder}" NO_DEFAULT_PATH REQUIRED)
endif()
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES FOREDRAFT_ZIG FOREDRAFT_TARGET)

# A named target also keeps Zig from using every instruction that the building CPU has.
if(FOREDRAFT_TARGET MATCHES "^(.*)-macos$")
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
  set(triple ${FOREDRAFT_TARGET}.12.0)
else()
  if(NOT CMAKE_HOST_WIN32)
    set(CMAKE_SYSTEM_NAME Windows)
    set(CMAKE_SYSTEM_PROCESSOR AMD64)
  endif()
  set(triple x86_64-windows-gnu)
endif()

set(CMAKE_CXX_COMPILER "${FOREDRAFT_ZIG}" c++ -target ${triple})
set(CMAKE_CXX_FLAGS_INIT "-g0 -fno-sanitize=undefined")  # Zig's defaults are the opposite
set(CMAKE_AR "${FOREDRAFT_ZIG}" CACHE FILEPATH "")
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")
set(CMAKE_INSTALL_NAME_TOOL unused)
# Zig builds libc++ for its first link, which takes a minute. CMake's trial programs need not wait for it.
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
