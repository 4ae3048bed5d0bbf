# Defines Stepwell::stepwell, the shared library, and Stepwell::static.
if(NOT TARGET Stepwell::stepwell)
  get_filename_component(_stepwell "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

  add_library(Stepwell::stepwell SHARED IMPORTED)
  set_target_properties(Stepwell::stepwell PROPERTIES
    IMPORTED_LOCATION "${_stepwell}/lib/libstepwell${CMAKE_SHARED_LIBRARY_SUFFIX}"
    INTERFACE_INCLUDE_DIRECTORIES "${_stepwell}/include")

  add_library(Stepwell::static STATIC IMPORTED)
  set_target_properties(Stepwell::static PROPERTIES
    IMPORTED_LOCATION "${_stepwell}/lib/libstepwell.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_stepwell}/include"
    INTERFACE_LINK_LIBRARIES "m;pthread;${CMAKE_DL_LIBS}")

  unset(_stepwell)
endif()
