; Installs the app for one user, so it needs no administrator. installer.py gives the definitions.
Unicode true
!if /FileExists "${NSISDIR}/Stubs/zlib-amd64-unicode" ; Debian's NSIS has it, and Wine needs it
  Target amd64-unicode
!endif
SetCompressor ${COMPRESSOR}
RequestExecutionLevel user
ManifestDPIAware true
AllowSkipFiles off

!include LogicLib.nsh
!include MUI2.nsh

!define ENTRY "Software\Microsoft\Windows\CurrentVersion\Uninstall\Fissure"

Name "Fissure"
OutFile "${INSTALLER}"
BrandingText "Fissure ${VERSION}"
InstallDir "$LOCALAPPDATA\Programs\Fissure"
InstallDirRegKey HKCU "${ENTRY}" "InstallLocation"

!define MUI_FINISHPAGE_TEXT "Fissure is installed, and is in the Start menu."
!define MUI_FINISHPAGE_RUN "$INSTDIR\fissure.exe"
!insertmacro MUI_PAGE_DIRECTORY
!insertmacro MUI_PAGE_INSTFILES
!insertmacro MUI_PAGE_FINISH
!define MUI_UNCONFIRMPAGE_TEXT_TOP "This removes Fissure. Your projects and settings are kept."
!insertmacro MUI_UNPAGE_CONFIRM
!insertmacro MUI_UNPAGE_INSTFILES
!insertmacro MUI_LANGUAGE English

!macro Refuse why
  MessageBox MB_OK|MB_ICONSTOP "${why}" /SD IDOK
  SetErrorLevel 2
  Abort
!macroend

; A program that is running cannot be opened for writing.
!macro RequireClosed program
  ${DoWhile} ${FileExists} "$INSTDIR\${program}"
    ClearErrors
    FileOpen $0 "$INSTDIR\${program}" a
    ${IfNot} ${Errors}
      FileClose $0
      ${ExitDo}
    ${EndIf}
    ${If} ${Cmd} `MessageBox MB_RETRYCANCEL|MB_ICONEXCLAMATION "Fissure is running. Close it first." /SD IDCANCEL IDCANCEL`
      SetErrorLevel 2
      Abort
    ${EndIf}
  ${Loop}
!macroend

Section
  StrLen $0 $INSTDIR
  IntOp $0 $0 + ${LONGEST_NAME}
  ${If} $0 > 258
    !insertmacro Refuse "The path of that folder is too long for Windows. Choose a shorter one."
  ${EndIf}
  !insertmacro RequireClosed fissure.exe
  !insertmacro RequireClosed fissure.com

  ; An earlier version's libraries would be loaded beside this one's. Only it knows its files.
  ${If} ${FileExists} "$INSTDIR\uninstall.exe"
  ${AndIf} ${FileExists} "$INSTDIR\fissure.com"
    DetailPrint "Removing the earlier version"
    ExecWait '"$INSTDIR\uninstall.exe" /S _?=$INSTDIR'
  ${EndIf}

  SetOutPath $INSTDIR
  WriteUninstaller "$INSTDIR\uninstall.exe"
  File /r "${APP}\*"

  SetOutPath $DOCUMENTS ; becomes the shortcut's working folder
  CreateShortcut "$SMPROGRAMS\Fissure.lnk" "$INSTDIR\fissure.exe"
  WriteRegStr HKCU "${ENTRY}" "DisplayName" "Fissure"
  WriteRegStr HKCU "${ENTRY}" "DisplayVersion" "${VERSION}"
  WriteRegStr HKCU "${ENTRY}" "DisplayIcon" "$INSTDIR\fissure.exe"
  WriteRegStr HKCU "${ENTRY}" "InstallLocation" $INSTDIR
  WriteRegStr HKCU "${ENTRY}" "UninstallString" '"$INSTDIR\uninstall.exe"'
  WriteRegStr HKCU "${ENTRY}" "QuietUninstallString" '"$INSTDIR\uninstall.exe" /S'
  WriteRegDWORD HKCU "${ENTRY}" "EstimatedSize" ${KILOBYTES}
  WriteRegDWORD HKCU "${ENTRY}" "NoModify" 1
  WriteRegDWORD HKCU "${ENTRY}" "NoRepair" 1
SectionEnd

Section Uninstall
  !insertmacro RequireClosed fissure.exe
  !insertmacro RequireClosed fissure.com
  !include "${REMOVAL}"
  Delete "$INSTDIR\uninstall.exe"
  RMDir $INSTDIR
  Delete "$SMPROGRAMS\Fissure.lnk"
  DeleteRegKey HKCU "${ENTRY}"
SectionEnd
