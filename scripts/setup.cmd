@echo off
rem scripts/setup for PowerShell and cmd. Unlike a .ps1 file, it runs under the default execution policy.
setlocal
cd /d "%~dp0.."
if not defined PYTHON set PYTHON=python
if not exist .venv\Scripts\pip.exe "%PYTHON%" -m venv .venv
if not exist .venv\Scripts\pip.exe exit /b 1
set "package=."
if not "%~1"=="" set "package=.[%~1]"
echo Building foredraft into .venv ... 1>&2
.venv\Scripts\pip.exe install --quiet "%package%"
exit /b %errorlevel%
