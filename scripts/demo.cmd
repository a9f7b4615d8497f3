@echo off
rem scripts/demo for PowerShell and cmd.
call "%~dp0setup.cmd"
if errorlevel 1 exit /b 1
"%~dp0..\.venv\Scripts\foredraft.exe" bench --limit 5 %*
exit /b %errorlevel%
