@echo off
rem scripts/test for PowerShell and cmd.
setlocal
call "%~dp0setup.cmd" dev
if errorlevel 1 exit /b 1
cd /d "%~dp0.."
.venv\Scripts\pytest.exe %*
exit /b %errorlevel%
