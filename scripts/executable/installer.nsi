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
!define USUAL_FOLDER "$LOCALAPPDATA\Programs\Fissure"

Name "Fissure"
OutFile "${INSTALLER}"
BrandingText "Fissure ${VERSION}"
InstallDir "${USUAL_FOLDER}"
InstallDirRegKey HKCU "${ENTRY}" "InstallLocation"

VIProductVersion "${VERSION_NUMBERS}"
VIAddVersionKey /LANG=1033 "ProductName" "Fissure"
VIAddVersionKey /LANG=1033 "FileDescription" "Fissure's installer"
VIAddVersionKey /LANG=1033 "FileVersion" "${VERSION}"
VIAddVersionKey /LANG=1033 "LegalCopyright" ""

Var Earlier ; the folder of the copy that is installed, if one is
Var Plan

!define MUI_ICON "${PICTURES}/fissure.ico"
!define MUI_UNICON "${PICTURES}/fissure.ico"
!define MUI_WELCOMEFINISHPAGE_BITMAP "${PICTURES}/side.bmp"

!define MUI_PAGE_HEADER_TEXT "Install Fissure"
!define MUI_PAGE_HEADER_SUBTEXT "Find where an image classifier breaks, see why, and mend it."
!define MUI_DIRECTORYPAGE_TEXT_TOP $Plan
!define MUI_DIRECTORYPAGE_TEXT_DESTINATION "Folder for the program"
!define MUI_PAGE_CUSTOMFUNCTION_LEAVE CheckFolder
!insertmacro MUI_PAGE_DIRECTORY

!define MUI_PAGE_HEADER_TEXT "Installing Fissure"
!define MUI_PAGE_HEADER_SUBTEXT "This can take a few minutes."
!insertmacro MUI_PAGE_INSTFILES

!define MUI_FINISHPAGE_TITLE "Fissure is installed"
!define MUI_FINISHPAGE_TEXT "You will find it in the Start menu. It saves your projects in Documents\Fissure."
!define MUI_FINISHPAGE_RUN "$INSTDIR\fissure.exe"
!define MUI_FINISHPAGE_RUN_TEXT "&Open Fissure now"
!insertmacro MUI_PAGE_FINISH

!define MUI_PAGE_HEADER_TEXT "Uninstall Fissure"
!define MUI_PAGE_HEADER_SUBTEXT "Only the program is removed."
!define MUI_UNCONFIRMPAGE_TEXT_TOP "Your projects and settings are kept. The projects are in Documents\Fissure, unless you saved them elsewhere."
!define MUI_UNCONFIRMPAGE_TEXT_LOCATION "Folder:"
!define MUI_PAGE_CUSTOMFUNCTION_LEAVE un.CheckClosed
!insertmacro MUI_UNPAGE_CONFIRM

!define MUI_PAGE_HEADER_TEXT "Uninstalling Fissure"
!define MUI_PAGE_HEADER_SUBTEXT "Only the program is removed."
!define MUI_INSTFILESPAGE_FINISHHEADER_TEXT "Fissure is uninstalled"
!define MUI_INSTFILESPAGE_FINISHHEADER_SUBTEXT "Your projects and settings were kept."
!insertmacro MUI_UNPAGE_INSTFILES
!insertmacro MUI_LANGUAGE English

; On a page, the user stays there and can choose again. Without pages, this is the end.
!macro GiveUp
  ${If} ${Silent}
    SetErrorLevel 2
  ${EndIf}
  Abort
!macroend

!macro Refuse why
  MessageBox MB_OK|MB_ICONEXCLAMATION "${why}" /SD IDOK
  !insertmacro GiveUp
!macroend

; A program that is running cannot be opened for writing.
!macro RequireClosed program
  ${DoWhile} ${FileExists} "${program}"
    ClearErrors
    FileOpen $0 "${program}" a
    ${IfNot} ${Errors}
      FileClose $0
      ${ExitDo}
    ${EndIf}
    ${If} ${Cmd} `MessageBox MB_RETRYCANCEL|MB_ICONEXCLAMATION "Fissure is running. Close it, then choose Retry." /SD IDCANCEL IDCANCEL`
      !insertmacro GiveUp
    ${EndIf}
  ${Loop}
!macroend

!macro RequireFissureClosed folder
  !insertmacro RequireClosed "${folder}\fissure.exe"
  !insertmacro RequireClosed "${folder}\fissure.com"
!macroend

; An earlier version's libraries would be loaded beside this one's. Only it knows its files.
!macro RemoveFrom folder
  ${If} ${FileExists} "${folder}\uninstall.exe"
  ${AndIf} ${FileExists} "${folder}\fissure.com"
    DetailPrint "Removing the earlier version"
    ExecWait '"${folder}\uninstall.exe" /S _?=${folder}'
    Delete "${folder}\uninstall.exe"
    RMDir "${folder}"
  ${EndIf}
!macroend

Function .onInit
  StrCpy $Plan "Fissure will be installed for you alone, so no administrator is needed."
  ReadRegStr $Earlier HKCU "${ENTRY}" "InstallLocation"
  ${If} $Earlier != ""
  ${AndIf} ${FileExists} "$Earlier\fissure.com"
    ReadRegStr $0 HKCU "${ENTRY}" "DisplayVersion"
    StrCpy $Plan "Version $0 is installed now. Version ${VERSION} will replace it."
    ${If} $0 == "${VERSION}"
      StrCpy $Plan "This version is installed already. Installing it again repairs it."
    ${EndIf}
    StrCpy $Plan "$Plan Your projects and settings are kept."
  ${Else}
    StrCpy $Earlier ""
  ${EndIf}
FunctionEnd

; Before anything is removed, so that a refusal leaves the earlier version whole.
Function CheckFolder
  StrLen $0 $INSTDIR
  IntOp $0 $0 + ${LONGEST_NAME}
  ${If} $0 > 258
    !insertmacro Refuse "The path of that folder is too long for Windows. Choose a shorter one."
  ${EndIf}
  ClearErrors
  CreateDirectory $INSTDIR
  GetTempFileName $0 $INSTDIR
  ${If} ${Errors}
    !insertmacro Refuse "You may not write to that folder. Choose one of your own, such as ${USUAL_FOLDER}."
  ${EndIf}
  Delete $0
  RMDir $INSTDIR ; if it is empty, since the user may still go back
  !insertmacro RequireFissureClosed $INSTDIR
  ${If} $Earlier != ""
    !insertmacro RequireFissureClosed $Earlier
  ${EndIf}
FunctionEnd

Section
  ${If} ${Silent}
    Call CheckFolder
  ${EndIf}
  ${If} $Earlier != ""
    !insertmacro RemoveFrom $Earlier
  ${EndIf}
  !insertmacro RemoveFrom $INSTDIR

  SetOutPath $INSTDIR
  WriteUninstaller "$INSTDIR\uninstall.exe"
  ; Before the files, so that Settings can remove an installation that broke off.
  WriteRegStr HKCU "${ENTRY}" "DisplayName" "Fissure"
  WriteRegStr HKCU "${ENTRY}" "DisplayVersion" "${VERSION}"
  WriteRegStr HKCU "${ENTRY}" "DisplayIcon" "$INSTDIR\fissure.exe"
  WriteRegStr HKCU "${ENTRY}" "InstallLocation" $INSTDIR
  WriteRegStr HKCU "${ENTRY}" "UninstallString" '"$INSTDIR\uninstall.exe"'
  WriteRegStr HKCU "${ENTRY}" "QuietUninstallString" '"$INSTDIR\uninstall.exe" /S'
  WriteRegDWORD HKCU "${ENTRY}" "EstimatedSize" ${KILOBYTES}
  WriteRegDWORD HKCU "${ENTRY}" "NoModify" 1
  WriteRegDWORD HKCU "${ENTRY}" "NoRepair" 1
  File /r "${APP}\*"

  SetOutPath $DOCUMENTS ; becomes the shortcut's working folder
  CreateShortcut "$SMPROGRAMS\Fissure.lnk" "$INSTDIR\fissure.exe"
SectionEnd

Function un.CheckClosed
  !insertmacro RequireFissureClosed $INSTDIR
FunctionEnd

Section Uninstall
  ${If} ${Silent}
    Call un.CheckClosed
  ${EndIf}
  !include "${REMOVAL}"
  Delete "$INSTDIR\uninstall.exe"
  RMDir $INSTDIR
  Delete "$SMPROGRAMS\Fissure.lnk"
  DeleteRegKey HKCU "${ENTRY}"
SectionEnd
